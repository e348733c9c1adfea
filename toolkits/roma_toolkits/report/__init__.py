"""Documents, workbooks and charts that can be sent on. Only `toolkit` runs in the server; the rest runs in a worker."""
