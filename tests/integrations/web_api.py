"""A web API on loopback that needs a key, and programs that call it."""

from tests.http.servers import WebServer
from toolcell import Http

KEY = "k3y-5be1c07a94d2"


class Api(WebServer):
    """It echoes each request, and so the key."""

    def http(self, **options):
        headers = {self.url: {"Authorization": f"Bearer {KEY}"}}
        return Http([self.url], headers=headers, ssl=self.ca_file, **options)

    def posts(self, *orders):
        """Return a program that gets, and then prints how a POST for each order ends."""
        return f"""
import requests
print(requests.get("{self.url}/orders").headers["Content-Type"])
for order in {orders}:
    try:
        print(requests.post(f"{self.url}/refunds/{{order}}", json=[order]).json())
    except requests.ConnectionError as error:
        print(error)
"""

    @property
    def sent(self):
        """The path of each request so far, all of which must have had the key."""
        assert all(it.all("Authorization") == [f"Bearer {KEY}"] for it in self.requests)
        return [it.path for it in self.requests]
