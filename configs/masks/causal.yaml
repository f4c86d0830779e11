# Each token sees itself and all before it in its document.
mask: causal
