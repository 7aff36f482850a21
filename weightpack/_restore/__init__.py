"""The one restore: pair, convert, check all of it, and only then assign. It needs no framework."""
