# Each token sees the last `window` tokens, itself included.
mask: window
