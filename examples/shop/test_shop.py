import io
from unittest import TestCase
from unittest.mock import patch

from shop import rates, shipping, stock


def replying(module, text):
    return patch.object(module, "urlopen", return_value=io.StringIO(text))


class ShopTest(TestCase):
    def test_exchange_rate(self):
        with replying(rates, '{"rate": 1.1}'):
            self.assertEqual(rates.exchange_rate("usd"), 1.1)

    def test_parcel_status(self):
        with replying(shipping, '{"status": "sent"}'):
            self.assertEqual(shipping.parcel_status(7), "sent")

    def test_units_left(self):
        with replying(stock, '{"units": 3}'):
            self.assertEqual(stock.units_left("mug"), 3)
