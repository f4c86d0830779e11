# Every token is a target, with all the text up to the last multiple of `stride` as its prefix.
mask: every_prefix
