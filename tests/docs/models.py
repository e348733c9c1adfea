"""Scripts that play the model in the guides. They take what they say from their prompts, by pattern."""

import re

from roma_engine import Call, Reply
from tests.items import reading
from tests.provider import plan
from tests.repositories import edit, editing

TOTALS = "SELECT count(*) AS contracts, count(fee) AS fees, sum(fee) AS total FROM rows"
BARE_CALL = re.compile(r'urlopen\(f"[^"]*"\)')
CONTRACTS = {
    "Check the contracts for services.": ["cleaning", "courier", "hosting", "insurance"],
    "Check the contracts for equipment.": ["coffee", "printers"],
}


def first_match(pattern, text):
    match = re.search(pattern, text)
    return match[1] if match else None


def rows_in(text):
    """The rows of the table in a text, without its header."""
    lines = [line for line in text.splitlines() if " | " in line and "---" not in line]
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in lines[1:]]


def contract_terms(content):
    fee = first_match(r"([\d,]+) euros", content)
    return {
        "supplier": first_match(r"Supplier: ([^.\n]+)", content),
        "fee": int(fee.replace(",", "")) if fee else None,
        "ends": first_match(r"(\d{4}-\d\d-\d\d)", content),
    }


def sum_up_contracts(call):
    if call.role != "aggregator":
        return None
    if not call.tool_outputs:
        return Reply(calls=[Call(name="data__query", arguments={"sql": TOTALS})])
    [[contracts, fees, total]] = rows_in(call.tool_outputs[0])
    return f"Of {contracts} contracts, {fees} state a fee. Together those cost {float(total):,.0f} euros a year."


def calls_without_timeout(content):
    findings = []
    for number, line in re.findall(r"^\s*(\d+)\W+(with urlopen.*)", content, re.MULTILINE):
        if BARE_CALL.search(line):
            findings.append({"line": int(number), "quote": line, "problem": "The call has no timeout."})
    return findings


def sum_up_findings(call):
    if call.role != "aggregator":
        return None
    findings = [f"- {item}:{line}: {problem}" for item, _, line, _, problem, _ in rows_in(call.text)]
    files = first_match(r"(\d+) items", call.text)
    return "\n".join([f"{files} files were read, with {len(findings)} findings.", *findings])


def timeout_edits(call):
    path = first_match(r"Make this change in (\S+),", call.task)
    return [edit(path, old, old.removesuffix(")") + ", timeout=10)") for old in BARE_CALL.findall(call.text)]


def add_timeouts(call):
    if call.role == "aggregator":
        return "Each urlopen call now has a timeout of 10 seconds."
    return editing(timeout_edits)(call)


def research_renewals(call):
    if call.role == "atomizer":
        return {"atomic": False}
    if call.role == "planner":
        return plan(*({"id": f"part{number}", "goal": goal} for number, goal in enumerate(CONTRACTS, 1)))
    if call.role == "aggregator":
        claims = re.findall(r"^- .* renews by itself.*?\[\d\]\.", call.text, re.MULTILINE)
        return "\n".join([f"{len(claims)} contracts renew by themselves:", *claims])
    if call.role != "executor":
        return None
    if not call.tool_outputs:
        paths = [f"contracts/{name}.txt" for name in CONTRACTS[call.task]]
        return Reply(calls=[Call(name="files__read", arguments={"path": path}) for path in paths])
    claims = []
    for mark, content in enumerate(call.tool_outputs, 1):
        terms = contract_terms(content)
        if notice := first_match(r"(Ending it takes .* notice)", content):
            claims.append(f'- {terms["supplier"]} renews by itself on {terms["ends"]}: "{notice}" [{mark}].')
    return "\n".join(["Found:", *claims])


extract_terms = reading(contract_terms, then=sum_up_contracts)
audit_timeouts = reading(calls_without_timeout, then=sum_up_findings)
