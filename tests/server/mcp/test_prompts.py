import pytest
from mcp import MCPError

from tests.harness import inside


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_each_profile_is_a_prompt_that_asks_for_solve(home, mode):
    (home / "roma.toml").write_text('[profiles.legal]\ndescription = "Contracts"\n')
    async with inside(mode=mode) as host:
        prompts = {prompt.name: prompt for prompt in (await host.client.list_prompts()).prompts}
        for recipe in (await host.describe())["recipes"]:
            del prompts[recipe]
        assert prompts.keys() == {"search", "write", "crypto", "legal"}
        assert prompts["legal"].description == "Contracts"
        for name, prompt in prompts.items():
            assert [(argument.name, argument.required) for argument in prompt.arguments] == [("goal", True)]
            [message] = (await host.client.get_prompt(name, {"goal": "Explain {x} in 日本語"})).messages
            assert f'solve tool of roma-mcp with profile "{name}"' in message.content.text
            assert message.content.text.endswith("Explain {x} in 日本語")


async def test_a_wrong_prompt_says_what_would_be_right(home):
    (home / "roma.toml").write_text("[profiles.legal]\n")
    async with inside() as host:
        for name, arguments, advice in [
            ("legl", {"goal": "x"}, "Did you mean 'legal'"),
            ("legal", {"gaol": "x"}, "Did you mean 'goal'"),
            ("legal", {"goal": " "}, "needs a goal"),
            ("legal", None, "needs a goal"),
        ]:
            with pytest.raises(MCPError, match=advice):
                await host.client.get_prompt(name, arguments)
