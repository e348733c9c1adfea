"""Small helpers that the engine, the toolkits and the server share. Nothing here is public.

This is the lowest layer, beside `errors`: its modules import only the standard library.
"""
