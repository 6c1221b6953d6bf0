"""Each suite has `measure(harness)`, called once for each repeat, and `report(harness)`."""
