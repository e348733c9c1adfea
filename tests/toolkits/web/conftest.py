from tests.toolkits.http.standin import clock, fence, ports, server, start  # noqa: F401
