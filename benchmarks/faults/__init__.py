"""Three replicas on a real Redis and PostgreSQL, under faults and through a rolling restart. See docs/faults.md.

deployment.py   the tools, rules and limits
fleet.py        the servers, and the log that they leave
upstream.py     the service behind the gateway, which keeps its own record
client.py       one call through the HTTP API or MCP
agents.py       what the agents of the fault run do
long_work.py    the waits, background calls and rollbacks that a kill cuts off
chaos.py        what is broken, and when
trial.py        the fault run
rolling.py      the rolling restart, behind balancer.py
evidence.py     what a run leaves
judges.py       what must never happen
report.py       what must have happened, and the figures
"""
