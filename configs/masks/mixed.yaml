# A windowed layer, then a full one, repeated. Any pattern works: window,window,window,causal
mask: window,causal
