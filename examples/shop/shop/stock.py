import json
from urllib.request import urlopen


def units_left(product):
    with urlopen(f"https://stock.example.com/{product}", timeout=10) as reply:
        return json.load(reply)["units"]
