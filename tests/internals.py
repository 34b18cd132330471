"""The forms between a step and its executor, for tests that look at them. Nothing is compiled."""

import jipu
from jipu.lower.devices import DeviceMap
from jipu.lower.passes import lower
from jipu.machines.xla.machine import CPU


def plan_of(function, *args, **options):
    return jipu.jit(function, jipu.Options(**options))._cache.look_up(args, {})[0].decision.plan


def lowered_for(function, *args, machine=CPU, devices=8, donated=(), **options):
    plan = plan_of(function, *args, **options)
    return lower(plan, DeviceMap(plan.ipus, plan.replicas, tuple(range(devices))), machine, donated)
