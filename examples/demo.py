"""A program that calls tools dozens of times, of which a model would have to read only the answer.

The tools are made-up stand-ins for a shop's APIs. They run in this process; the program runs in
the jail of a private server.
"""

import collections
import dataclasses
import datetime
import random
import sys

from toolcell import Sandbox, ToolcellError

RATES = {"USD": 1.0, "EUR": 1.08, "GBP": 1.27, "JPY": 0.0067}
CUSTOMERS = [f"C{number}" for number in range(101, 141)]

QUESTION = "Which three customers owed the most on overdue invoices on 1 July 2026, in dollars?"
PROGRAM = """\
import asyncio

customers = await list_customers()
ledgers = await asyncio.gather(*(get_invoices(customer) for customer in customers))
currencies = {invoice["currency"] for ledger in ledgers for invoice in ledger}
rates = {currency: await get_rate(currency) for currency in currencies}

owed = {}
for customer, ledger in zip(customers, ledgers):
    overdue = [it for it in ledger if not it["paid"] and it["due"] < today]
    owed[customer] = sum(it["amount"] * rates[it["currency"]] for it in overdue)

for customer in sorted(owed, key=owed.get, reverse=True)[:3]:
    print(f"{customer} owes ${owed[customer]:,.2f}")
"""


@dataclasses.dataclass
class Invoice:
    due: datetime.date
    amount: float
    currency: str
    paid: bool


def list_customers() -> list[str]:
    """Return every customer's id."""
    return CUSTOMERS


def get_invoices(customer: str) -> list[Invoice]:
    """Return a customer's invoices."""
    dice = random.Random(customer)
    currency = dice.choice(list(RATES))
    return [
        Invoice(
            due=datetime.date(2026, 1, 1) + datetime.timedelta(dice.randrange(365)),
            amount=round(dice.uniform(50, 5000) / RATES[currency], 2),
            currency=currency,
            paid=dice.random() < 0.8,
        )
        for _ in range(dice.randint(20, 80))
    ]


async def get_rate(currency: str) -> float:
    """Return what one unit of a currency is worth in dollars."""
    return RATES[currency]


def main() -> None:
    print(f"{QUESTION}\n\n{PROGRAM}")
    tools = [list_customers, get_invoices, get_rate]
    with Sandbox.local() as box:
        result = box.run(PROGRAM, tools, inputs={"today": datetime.date(2026, 7, 1)})
        isolation = box.info()["isolation"]
    if not result.ok:
        sys.exit(result.text())
    counts = collections.Counter(call.tool for call in result.calls)
    print(f"Answer:\n{result.text()}\n")
    print(
        f"{counts.total()} tool calls ({', '.join(f'{n} {tool}' for tool, n in counts.items())}) "
        f"in {result.usage.wall_ms:.0f} ms, from a jail in {isolation} mode."
    )


if __name__ == "__main__":
    try:
        main()
    except ToolcellError as error:
        sys.exit(str(error))
