"""Sends a long document for each of three customers. Run it beside the app: `python crowd.py`."""

import httpx2

from sluicegate.client import Client

CUSTOMERS = ("acme", "globex", "initech")
TEXT = "\n\n".join(f"This is page {number}." for number in range(1, 22))


def send(url: str, customer: str) -> str:
    with httpx2.Client(cookies={"customer": customer}) as http:
        upload = http.post(f"{url}/uploads", content=TEXT).raise_for_status().json()
        client = Client(f"{url}/jobs", http=http)
        return client.submit("process", upload, note="21 pages").task.id


if __name__ == "__main__":
    for customer in CUSTOMERS:
        print(send("http://127.0.0.1:8000", customer))
