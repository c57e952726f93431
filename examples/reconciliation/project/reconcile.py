"""Totals transactions by account: `python -m reconcile FOLDER REPORT`."""

import csv
import sys
from collections import defaultdict
from decimal import Decimal
from pathlib import Path

from tabulate import tabulate

amounts = defaultdict(list)
for path in sorted(Path(sys.argv[1]).glob("*.csv")):
    with open(path, newline="") as file:
        for row in csv.DictReader(file):
            amounts[row["account"]].append(Decimal(row["amount"]))

rows = [("account", "transactions", "total")]
rows += [(account, len(each), sum(each)) for account, each in sorted(amounts.items())]
with open(sys.argv[2], "w", newline="") as file:
    csv.writer(file).writerows(rows)
print(tabulate(rows))
