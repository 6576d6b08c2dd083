"""Has pydantic-ai finish a task that needs two tools, through /v1/responses and then through /v1/messages.

    python benchmarks/clients/agent_loops.py http://127.0.0.1:8000

Run it in an environment that has `pydantic-ai-slim[openai,anthropic]`. It traces nothing, and calls only that address.
"""

import argparse
import sys

from pydantic import BaseModel
from pydantic_ai import Agent, AgentRunError, UsageLimits, capture_run_messages
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

TASK = "Get the temperature in Paris, and get the population of Paris."
SETTINGS = {
    "max_tokens": 120,
    "temperature": 0,
    "extra_headers": {"anthropic-version": "2023-06-01"},  # under a later one, pydantic-ai drops the temperature
}
# pydantic-ai announces a withdrawn tool. If it does so in a system message, SmolLM2 ignores the results before that.
PROFILE = {"supports_inline_system_prompts": False}


class Facts(BaseModel):
    temperature: int
    population: int


PARIS = Facts(temperature=17, population=2102650)


def run(model):
    """Whether the agent called both tools, and then answered with what they returned."""
    called = set()
    agent = Agent(model, output_type=Facts, model_settings=SETTINGS)

    def until_called(_, tool):
        """A small model goes on calling a tool for as long as it is offered."""
        return None if tool.name in called else tool

    @agent.tool_plain(prepare=until_called)
    def get_temperature(city: str) -> str:
        """Get the temperature in a city."""
        called.add("get_temperature")
        return f"The temperature in {city} is {PARIS.temperature} degrees."

    @agent.tool_plain(prepare=until_called)
    def get_population(city: str) -> str:
        """Get the population of a city."""
        called.add("get_population")
        return f"The population of {city} is {PARIS.population}."

    with capture_run_messages() as messages:
        try:
            answer = agent.run_sync(TASK, usage_limits=UsageLimits(request_limit=4)).output
        except AgentRunError as error:
            answer = error
    for message in messages:
        for part in message.parts:
            said = [getattr(part, name) for name in ("tool_name", "args", "content") if hasattr(part, name)]
            print(f"  {part.part_kind}:", *said)
    print(f"  answer: {answer}", flush=True)
    return called == {"get_temperature", "get_population"} and answer == PARIS


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("url")
    url = parser.parse_args().url.rstrip("/")
    Agent.instrument_all(False)
    openai = OpenAIProvider(base_url=f"{url}/v1", api_key="none")
    models = {
        "/v1/responses": OpenAIResponsesModel("default", provider=openai, profile=PROFILE),
        "/v1/messages": AnthropicModel("default", provider=AnthropicProvider(base_url=url, api_key="none")),
    }
    failed = []
    for route, model in models.items():
        print(route, flush=True)
        if not run(model):
            failed.append(route)
    sys.exit(f"The loop did not finish through {' and '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
