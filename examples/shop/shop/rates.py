import json
from urllib.request import urlopen


def exchange_rate(currency):
    with urlopen(f"https://rates.example.com/{currency}") as reply:
        return json.load(reply)["rate"]
