# A prefix of random length attends in both directions; only the rest carries loss.
mask: prefix
