-- KEYS[1]  NAMESPACE:recurring:records     hash: key -> "version\nindex entry\ndata"
-- KEYS[2]  NAMESPACE:recurring:index       sorted set, in text order: "partition attend_at key", with attend_at zero-padded
-- KEYS[3]  NAMESPACE:recurring:history:    followed by a key, a hash: slot -> entry
--
-- All records share one hash, so an eviction takes all or none and workers can tell. The index can be rebuilt from
-- them, and has the member WHOLE unless it needs to be.
--
-- ARGV[1] names a function below and ARGV[2] is its arguments in MessagePack. Times stay text: Lua prints only 14 digits.
local records, index, history = KEYS[1], KEYS[2], KEYS[3]
local WHOLE = "!"
local commands = {}

-- Lua's stack holds about 8,000 arguments.
local function in_chunks(command, key, args)
  local replies = {}
  for first = 1, #args, 4000 do
    local reply = redis.call(command, key, unpack(args, first, math.min(first + 3999, #args)))
    if type(reply) == "table" then
      for i = 1, #reply do replies[first + i - 1] = reply[i] end
    end
  end
  return replies
end

local function header(value)
  if not value then return "", "" end
  return string.match(value, "^([^\n]*)\n?([^\n]*)")
end

-- Empty for a role that may not call INFO.
local function run_id()
  local info = redis.pcall("INFO", "server")
  local at = type(info) == "string" and string.find(info, "run_id:", 1, true)
  return at and string.match(info, "%x*", at + 7) or ""
end

function commands.read(keys, partitions, bound, limit, most_bytes)
  local asked = #keys
  if #partitions > 0 and not redis.call("ZSCORE", index, WHOLE) and redis.call("EXISTS", records) == 1 then
    return false
  end
  for _, partition in ipairs(partitions) do
    local room = limit - (#keys - asked)
    if room <= 0 then break end
    local entries = redis.call("ZRANGEBYLEX", index, "[" .. partition .. " ", "(" .. partition .. " " .. bound, "LIMIT", 0, room)
    for _, entry in ipairs(entries) do keys[#keys + 1] = string.sub(entry, #partition + #bound + 3) end
  end
  local found, values, bytes = {}, {}, 0
  for first = 1, #keys, 50 do
    for i, value in ipairs(redis.call("HMGET", records, unpack(keys, first, math.min(first + 49, #keys)))) do
      if value and bytes < most_bytes then
        found[#found + 1], values[#values + 1] = keys[first + i - 1], value
        local data_at = string.find(value, "\n", (string.find(value, "\n", 1, true) or #value) + 1, true)
        bytes = bytes + #value - (data_at or #value)
      end
    end
    if bytes >= most_bytes then break end
  end
  return {found, values, run_id()}
end

-- A write is {key, expected version, data, index entry, history slot, history entry}.
function commands.commit(version, changes, run)
  if run ~= "" and run ~= run_id() then return string.rep("0", #changes) end
  local keys = {}
  for _, writes in ipairs(changes) do
    for _, write in ipairs(writes) do keys[#keys + 1] = write[1] end
  end
  local first_ever = redis.call("EXISTS", records) == 0
  local stored = in_chunks("HMGET", records, keys)
  local set, deleted, unindexed, indexed, noted, made = {}, {}, {}, {}, {}, {}
  local position = 0
  for number, writes in ipairs(changes) do
    local matches, old_entries = true, {}
    for i, write in ipairs(writes) do
      local found, entry = header(stored[position + i])
      matches = matches and found == write[2]
      old_entries[i] = entry
    end
    position = position + #writes
    made[number] = matches and "1" or "0"
    if matches then
      for i, write in ipairs(writes) do
        if old_entries[i] ~= "" then unindexed[#unindexed + 1] = old_entries[i] end
        if write[3] == "" then
          deleted[#deleted + 1] = write[1]
        else
          set[#set + 1] = write[1]
          set[#set + 1] = version .. "\n" .. write[4] .. "\n" .. write[3]
          if write[4] ~= "" then
            indexed[#indexed + 1] = "0"
            indexed[#indexed + 1] = write[4]
          end
          if write[6] ~= "" then noted[#noted + 1] = write end
        end
      end
    end
  end
  -- This write goes first: a Redis that is out of memory refuses a script only until it has written something.
  in_chunks("HSET", records, set)
  if first_ever then
    redis.call("DEL", index)
    redis.call("ZADD", index, 0, WHOLE)
  end
  in_chunks("HDEL", records, deleted)
  in_chunks("ZREM", index, unindexed)
  in_chunks("ZADD", index, indexed)
  -- The records are written by now, so a history key of the wrong type must not fail the batch.
  for _, write in ipairs(noted) do redis.pcall("HSET", history .. write[1], write[5], write[6]) end
  for _, key in ipairs(deleted) do redis.call("DEL", history .. key) end
  return table.concat(made)
end

function commands.present(channels)
  local counts = redis.pcall("PUBSUB", "NUMSUB", unpack(channels))
  if counts.err then return {"", {}} end
  return {run_id(), counts}
end

function commands.reindex(cursor)
  local page = redis.call("HSCAN", records, cursor, "COUNT", 1000)
  for i = 2, #page[2], 2 do
    local _, entry = header(page[2][i])
    if entry ~= "" then redis.call("ZADD", index, 0, entry) end
  end
  if page[1] == "0" then redis.call("ZADD", index, 0, WHOLE) end
  return page[1]
end

local result = commands[ARGV[1]](unpack(cmsgpack.unpack(ARGV[2])))
local time = redis.call("TIME")
return {time[1], time[2], result}
