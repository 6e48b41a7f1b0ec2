"""`check-fabric`, which checks a cluster's hosts and the links between them.

check.py runs the steps in order and records the cases. inspection.py looks at each host, rounds.py
pairs the hosts, links.py measures the pairs with a probe from probes.py, and diagnosis.py decides
which hosts and links are bad.
"""
