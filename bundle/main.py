"""What the host starts, once uv has installed the wheel beside this file."""

import os

from roma_server.cli import main

# A host may leave the placeholder of a field that the user left empty.
for name, value in list(os.environ.items()):
    if name.startswith("ROMA_") and value.startswith("${user_config."):
        del os.environ[name]

main()
