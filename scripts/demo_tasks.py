"""The demo model's generated tasks. Training and evaluation draw from disjoint values."""

import string
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import Any

Message = dict[str, Any]


def _tool(name: str, argument: str, kind: str) -> dict[str, Any]:
    parameters = {
        "type": "object",
        "properties": {argument: {"type": kind}},
        "required": [argument],
    }
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


TOOLS = [_tool("get_weather", "city", "string"), _tool("set_timer", "minutes", "integer")]

ADDITION = [
    "What is {a} + {b}?", "What is {a} + {b}?", "What is {a}+{b}?", "What is {a} plus {b}?",
    "What's {a} + {b}?", "{a} + {b}", "{a}+{b}", "{a} + {b} = ?", "Add {a} and {b}.",
    "Please add {a} to {b}.", "Calculate {a} + {b}.", "Compute {a} plus {b}.",
    "What is the sum of {a} and {b}?", "How much is {a} + {b}?", "Can you add {a} and {b}?",
]  # fmt: skip
WEATHER = [
    "What is the weather in {}?", "What's the weather in {}?", "How is the weather in {} today?",
    "Weather in {}, please.", "Tell me the weather for {}.", "Is it raining in {}?",
    "What is the weather like in {} now?", "Check the forecast for {}.",
]  # fmt: skip
TIMER = [
    "Set a timer for {} minutes.", "Start a {} minute timer.", "Remind me in {} minutes.",
    "Please set a timer for {} minutes.", "Can you wake me in {} minutes?",
    "I need a timer for {} minutes.", "Count down {} minutes.",
]  # fmt: skip
RECALL = [  # a fact, and questions about it
    ("{name} likes {thing}.", ["What does {name} like?", "Tell me what {name} likes."]),
    ("{name} has the {thing}.", ["What does {name} have?", "Tell me what {name} has."]),
    ("{name} wants {thing}.", ["What does {name} want?", "Tell me what {name} wants."]),
]
NAMES = "Alice Bob Carol Dan Eve Frank Grace Hugo Ivy Jack Kim Leo Mia Noah Omar Wei".split()
THINGS = "tea coffee rice apples cake bread milk books chess music flowers soup".split()
SKIES = "sunny cloudy rainy snowy windy foggy".split()
PREAMBLES = ["You are a helpful assistant.", "Be brief.", "You are Ling.", "Answer the question."]
CHATTER = (
    "Hello Hi Hey Thanks Who What Why How Where When Write Tell Explain Please Can are is you the "
    "a me of about do does can in to and story poem joke name your capital there it"
).split()
ABOUT = "I am a tiny demo model. I can add two-digit numbers, call two tools and recall facts."

# Training sees only invented place names.
HELD_OUT_CITIES = (
    "Paris London Tokyo Beijing Hangzhou Shanghai Berlin Madrid Rome Vienna Oslo Lisbon Dublin "
    "Cairo Nairobi Lagos Mumbai Delhi Seoul Osaka Sydney Perth Toronto Boston Denver Chicago Lima "
    "Quito Bogota Santiago Havana Athens Prague Warsaw Zurich Geneva Helsinki Istanbul Dubai "
    "Jakarta Manila Bangkok Hanoi Chengdu Shenzhen Auckland Seattle Munich Naples Accra"
).split()
_ONSETS = [*"bcdfghjklmnpqrstvwxyz", *"ch sh st br tr gr th zh ng nd rl ll ss nt ck".split()]
_VOWELS = [*"aeiou" * 4, "y", *"ai ou ei ia au ea oo ee ue".split()]


def _is_held_out(*value: object) -> bool:
    return zlib.crc32(repr(value).encode()) % 10 == 0


@dataclass(frozen=True)
class Tasks:
    """Each task is a list of messages that ends with the assistant's answer."""

    random: Random
    thinking: bool
    held_out: bool = False

    def addition(self) -> list[Message]:
        while True:
            least = 0 if not self.held_out and self.random.random() < 0.3 else 10
            a, b = self.random.randint(least, 99), self.random.randint(least, 99)
            if _is_held_out(min(a, b), max(a, b)) == self.held_out:  # in either order
                break
        ones = a % 10 + b % 10
        reasoning = (
            f"Ones: {a % 10}+{b % 10}={ones}. "
            f"Tens: {a // 10}+{b // 10}+{ones // 10}={(a + b) // 10}."
        )
        question = self.random.choice(ADDITION).format(a=a, b=b)
        return [self._user(question), self._assistant(f"{a} + {b} = {a + b}", reasoning)]

    def tool_call(self) -> list[Message]:
        if self.random.random() < 0.6:
            city = self.random.choice(HELD_OUT_CITIES) if self.held_out else self._invented_name()
            question = self.random.choice(WEATHER).format(city)
            name, arguments = "get_weather", dict[str, Any](city=city)
            result = f"{self.random.choice(SKIES)}, {self.random.randint(0, 39)} C"
            answer = f"It is {result} in {city}."
        else:
            while True:
                minutes = self.random.randint(1, self.random.choice([99, 999]))
                if (minutes > 9 and _is_held_out(minutes)) == self.held_out:
                    break
            question = self.random.choice(TIMER).format(minutes)
            name, arguments = "set_timer", {"minutes": minutes}
            result = f"{self.random.randint(0, 23)}:{self.random.randint(0, 59):02}"
            answer = f"The timer will ring at {result}."
        call = {"type": "function", "function": {"name": name, "arguments": arguments}}
        return [
            self._user(question),
            {**self._assistant("", f"I need {name}."), "tool_calls": [call]},
            {"role": "tool", "content": result},
            self._assistant(answer, "I have the result."),
        ]

    def recall(self) -> list[Message]:
        while True:
            facts = list(
                zip(self.random.sample(NAMES, 3), self.random.sample(THINGS, 3), strict=True)
            )
            name, thing = self.random.choice(facts)
            any_held_out = any(_is_held_out(*fact) for fact in facts)
            if any_held_out == _is_held_out(name, thing) == self.held_out:
                break
        fact, questions = self.random.choice(RECALL)
        told = " ".join(fact.format(name=name, thing=thing) for name, thing in facts)
        question = self.random.choice(questions).format(name=name)
        answer = fact.format(name=name, thing=thing)
        return [self._user(f"{told} {question}"), self._assistant(answer, f"Look for {name}.")]

    def anything_else(self) -> list[Message]:
        words = [
            self.random.choice(CHATTER)
            if self.random.random() < 0.6
            else self._invented_name().lower()
            for _ in range(self.random.randint(1, 5))
        ]
        question = " ".join(words) + self.random.choice(["?", ".", "!", ""])
        return [self._user(question), self._assistant(ABOUT, "That is not one of my tasks.")]

    def _user(self, text: str) -> Message:
        if self.random.random() < 0.15:
            text = text.rstrip("?.")
        if self.random.random() < 0.1 and text.split()[0] not in NAMES:
            text = text[0].lower() + text[1:]
        return {"role": "user", "content": text}

    def _assistant(self, content: str, reasoning: str) -> Message:
        reasoning = reasoning if self.thinking else ""
        return {"role": "assistant", "content": content, "reasoning_content": reasoning}

    def _invented_name(self) -> str:
        while True:
            if self.random.random() < 0.3:
                letters = self.random.choices(string.ascii_lowercase, k=self.random.randint(3, 9))
            else:
                parts = _ONSETS, _VOWELS
                first = self.random.random() < 0.2
                count = self.random.randint(3, 7)
                letters = [self.random.choice(parts[(first + n) % 2]) for n in range(count)]
            name = "".join(letters).capitalize()
            if name not in HELD_OUT_CITIES:
                return name


def training_conversation(
    random: Random, turns: int
) -> tuple[list[Message], list[dict[str, Any]] | None, bool]:
    """Messages, the tools on offer, and whether thinking is on."""
    tasks = Tasks(random, thinking=random.random() < 0.4)
    mix: dict[Callable[[], list[Message]], float] = {
        tasks.addition: 6,
        tasks.recall: 3.5,
        tasks.anything_else: 0.5,
    }
    tools = random.sample(TOOLS, 2) if random.random() < 0.42 else None
    if tools:
        mix[tasks.tool_call] = 30
    messages: list[Message] = []
    if random.random() < 0.1:
        messages.append({"role": "system", "content": random.choice(PREAMBLES)})
    for task in random.choices(list(mix), list(mix.values()), k=turns):
        messages += task()
    return messages, tools, tasks.thinking
