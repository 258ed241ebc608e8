"""Write preference pairs that are made by rule, for trying DPO: which of two words is of a kind."""

import argparse
import json
import random
from pathlib import Path

KINDS = {
    "an animal": "cat dog horse lion tiger rabbit wolf sheep goat mouse bear fox",
    "a colour": "red blue green yellow purple pink brown black white grey violet crimson",
    "a country": "France Spain Japan China Brazil Egypt India Canada Italy Kenya Peru Norway",
    "a food": "bread cheese rice soup cake butter pasta honey pizza bacon salad yogurt",
    "a job": "doctor teacher farmer lawyer nurse pilot baker judge driver singer dentist waiter",
    "a vehicle": "car bus train truck boat ship plane bicycle taxi van tractor ferry",
}
PAIRS = 2000


def pairs() -> list[dict[str, str]]:
    """No two are about the same two words. Any word may be right or wrong, and may come first or second."""
    rng = random.Random(0)
    words = [(word, kind) for kind, listed in KINDS.items() for word in listed.split()]
    records = []
    for both in rng.sample([(a, b) for a in words for b in words if a[1] < b[1]], PAIRS):
        (right, kind), (wrong, _) = rng.sample(both, 2)
        first, second = rng.sample([right, wrong], 2)
        prompt = f"Which is {kind}, {first} or {second}?\nAnswer:"
        records.append({"prompt": prompt, "chosen": f" {right}", "rejected": f" {wrong}"})
    return records


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="a new .jsonl file")
    file = parser.parse_args().file
    try:
        with file.open("x") as out:
            out.writelines(json.dumps(record) + "\n" for record in pairs())
    except OSError as error:
        parser.error(f"cannot write {file}: {error.strerror}")
