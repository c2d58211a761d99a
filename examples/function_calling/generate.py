"""Write the data set: python -m examples.function_calling.generate

Each row offers two tools, makes a request, and answers it with one call. No request appears
twice, so those of the validation and test sets are held out.
"""

import itertools
import random
from pathlib import Path

from examples.jsonl import as_jsonl, write

FOLDER = Path(__file__).with_name("data")
SIZES = {"train": 200, "valid": 16, "test": 40}

VALUES = {
    "city": [
        "Oslo",
        "Lima",
        "Cairo",
        "Osaka",
        "Perth",
        "Quito",
        "Dublin",
        "Accra",
        "Hanoi",
        "Denver",
        "Turin",
        "Riga",
    ],
    "minutes": [2, 3, 5, 8, 10, 12, 15, 20, 25, 40, 45, 90],
    "genre": [
        "jazz",
        "blues",
        "techno",
        "opera",
        "reggae",
        "folk",
        "salsa",
        "punk",
        "soul",
        "ambient",
        "disco",
        "gospel",
    ],
    "item": [
        "milk",
        "rice",
        "lemons",
        "soap",
        "coffee",
        "onions",
        "flour",
        "eggs",
        "tea",
        "butter",
        "lentils",
        "honey",
    ],
    "word": ["bridge", "window", "river", "garden", "ticket"],
    "language": ["French", "Polish", "Swahili"],
    "room": ["kitchen", "garage", "hall", "attic", "office"],
    "percent": [10, 35, 80],
}
REQUESTS = {
    ("get_weather", "city"): [
        "What is the weather like in {city}?",
        "Do I need an umbrella in {city} today?",
        "How cold is it in {city}?",
        "Give me the forecast for {city}.",
    ],
    ("set_timer", "minutes"): [
        "Set a timer for {minutes} minutes.",
        "Wake me in {minutes} minutes.",
        "Count down {minutes} minutes, please.",
        "Tell me when {minutes} minutes have passed.",
    ],
    ("play_music", "genre"): [
        "Play some {genre}.",
        "I feel like listening to {genre}.",
        "Put on a {genre} playlist.",
        "Could we have {genre} in the background?",
    ],
    ("add_to_list", "item"): [
        "Add {item} to my shopping list.",
        "We have run out of {item}.",
        "Remind me to buy {item}.",
        "Put {item} on the list.",
    ],
    ("translate", "word", "language"): [
        "How do you say {word} in {language}?",
        "Translate {word} into {language}.",
        "What is the {language} word for {word}?",
    ],
    ("dim_lights", "room", "percent"): [
        "Dim the {room} lights to {percent} percent.",
        "Set the lamps in the {room} to {percent}%.",
        "I want {percent}% brightness in the {room}.",
    ],
}


def schema(name, *parameters):
    kinds = {p: "integer" if isinstance(VALUES[p][0], int) else "string" for p in parameters}
    shape = {"type": "object", "properties": {p: {"type": kind} for p, kind in kinds.items()}}
    return {"type": "function", "function": {"name": name, "parameters": shape}}


def chats(rng):
    for tool, requests in REQUESTS.items():
        name, *parameters = tool
        for request, *values in itertools.product(requests, *(VALUES[p] for p in parameters)):
            arguments = dict(zip(parameters, values, strict=True))
            call = {"type": "function", "function": {"name": name, "arguments": arguments}}
            other = rng.choice([t for t in REQUESTS if t != tool])
            yield {
                "messages": [
                    {"role": "user", "content": request.format(**arguments)},
                    {"role": "assistant", "content": "", "tool_calls": [call]},
                ],
                "tools": [schema(*offered) for offered in rng.sample([tool, other], 2)],
            }


def files():
    rng = random.Random(0)
    rows = list(chats(rng))
    rng.shuffle(rows)
    left = iter(rows)
    return {f"{name}.jsonl": as_jsonl(itertools.islice(left, n)) for name, n in SIZES.items()}


if __name__ == "__main__":
    write(FOLDER, files())
