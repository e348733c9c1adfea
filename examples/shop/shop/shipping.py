import json
from urllib.request import urlopen


def parcel_status(number):
    with urlopen(f"https://parcels.example.com/{number}") as reply:
        return json.load(reply)["status"]
