"""The names of weekdays and months. They are listed here because the standard library's follow the host's locale."""

from difflib import get_close_matches

WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
MONTHS = (
    *("January", "February", "March", "April", "May", "June"),
    *("July", "August", "September", "October", "November", "December"),
)


def _by_spelling(names: tuple[str, ...], first: int) -> dict[str, int]:
    return {name[:size].lower(): n for n, name in enumerate(names, first) for size in range(len(name), 2, -1)}


#: By three or more letters of the name, in lower case and longest first. Monday is 0, and January is 1.
WEEKDAY_NUMBERS, MONTH_NUMBERS = _by_spelling(WEEKDAYS, 0), _by_spelling(MONTHS, 1)
_SPELLINGS = WEEKDAY_NUMBERS | MONTH_NUMBERS


def short_name(word: str) -> str:
    """`"Mon"` for `"MONDAY"` and `"Sep"` for `"sept"`. Any other word is left as it is."""
    return word[:3].title() if word.lower() in _SPELLINGS else word


def respell(word: str) -> str:
    """The one weekday or month that a word nearly is, in as many letters. Any other word is left as it is."""
    names = [name[:3] if len(word) == 3 else name for name in WEEKDAYS + MONTHS]
    # Three letters leave so little to go on that the first two must be right.
    near = [name for name in names if name[:2] == word[:2].title()]
    close = get_close_matches(word.title(), near, cutoff=0.6 if len(word) == 3 else 0.8)
    return close[0] if len(close) == 1 and word.lower() not in _SPELLINGS else word
