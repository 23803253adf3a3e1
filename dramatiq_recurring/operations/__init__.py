"""What operators and apps do to stored chains. The Python API and every other way in call these."""
