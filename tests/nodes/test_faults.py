"""No session runs twice, and nothing that was acknowledged or stored is lost."""

import os

import pytest

from tests.nodes.storm import Storm, Watch

SEED = int(os.environ.get("CHAOS_SEED", "1"))
FAULTS = {
    "kill_web": 12,
    "kill_worker": 13,
    "kill_node": 30,
    "short_partition": 50,
    "slow_bucket": 20,
    "absent_bucket": 30,
    "drain": 12,
    # After each of these the node is lost.
    "long_partition": 15,
    "hung_node": 6,
    "late_return": 8,
    "destroyed_node": 4,
}


@pytest.mark.soak
@pytest.mark.timeout(2 * 3600)
def test_200_faults(new_fleet):
    with new_fleet(names=("a", "b", "c"), LEASE_SECONDS=4) as fleet:
        storm = Storm(fleet, SEED)
        # So that each has a state to go back to.
        storm.put_to_sleep(storm.subjects)
        faults = [fault for fault, count in FAULTS.items() for _ in range(count)]
        with Watch(fleet, storm.subjects) as watch:
            try:
                for fault in storm.chance.sample(faults, len(faults)):
                    print(storm.faults.total(), fault, flush=True)
                    storm.strike(fault)
                    assert not watch.seen_twice
                for subject in storm.subjects:
                    storm.verify(subject)
            finally:
                print(storm.faults, storm.outcomes, *storm.refusals, fleet.log[-5000:], sep="\n")
        assert storm.faults.total() == 200
        assert storm.outcomes.keys() == {"woke elsewhere", "recovered", "newer data kept"}
        assert len(watch.seen_running) > 2 * len(storm.subjects)
        logs = [each.last_log if each.is_destroyed else each.log for each in fleet.nodes.values()]
        assert "Traceback" not in "".join([fleet.log, *logs])
