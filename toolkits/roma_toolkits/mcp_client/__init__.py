"""Other MCP servers as toolkits. The MCP SDK is slow to import, so it loads only when there is a server to use."""

from roma_toolkits.mcp_client.config import Policy
from roma_toolkits.mcp_client.servers import Servers, login

__all__ = ["Policy", "Servers", "login"]
