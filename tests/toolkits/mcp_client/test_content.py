from mcp.types import TextContent

from roma_toolkits.mcp_client.content import convert
from tests.toolkits.context import Context


async def test_an_address_in_json_is_recorded_whole(tmp_path):
    text = r'{"u": "https:\/\/x.example\/\u00df?a=1\u0026b=2\n\ud83d\ude00"}'
    result = await convert("s", [TextContent(type="text", text=text)], Context(tmp_path))
    assert (result.text, [source.uri for source in result.sources]) == (text, ["https://x.example/ß?a=1&b=2"])
