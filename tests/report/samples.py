"""Reports of each kind that the views must handle, and a reader of their HTML."""

import dataclasses
import functools
from html.parser import HTMLParser

import jax.numpy as jnp
import optax

import jipu
from tests.oracle import chain, normal, training_step

HOSTILE = "</style></script><img src=x onerror=alert(1)>\"'&amp;$x$\0\x1b\u202e\ud800"
SMALL_CHIP = dataclasses.replace(jipu.targets.MK2, name="small", tiles=16, bytes_per_tile=64)


@functools.cache
def training(stages=2, micro_batches=4, **options):
    loss, params, batch = chain(stages, batch=2 * micro_batches)
    optimizer = optax.sgd(0.1, momentum=0.9)
    step = jipu.jit(training_step(loss, optimizer, micro_batches), jipu.Options(**options))
    return step.report(params, optimizer.init(params), *batch)


def hostile():
    """Each name that a user can choose is `HOSTILE`."""

    def step(params, x):
        def loss(params, x):
            with jipu.stage(0, name=HOSTILE):
                x = x @ params[HOSTILE]
            with jipu.stage(1):
                return jnp.sum(x @ params[HOSTILE])

        return jipu.value_and_grad(loss, micro_batches=2)(params, x)

    step.__name__ = HOSTILE
    options = jipu.Options(target=dataclasses.replace(SMALL_CHIP, name=HOSTILE))
    return jipu.jit(step, options).report({HOSTILE: normal(0, 4, 4)}, normal(1, 4, 4))


class Page(HTMLParser):
    """The tags, attributes and text of some HTML, whose tags must nest."""

    def __init__(self, html):
        super().__init__()
        self.elements, self.texts, self.css, self._open = [], [], [], []
        self.feed(html)
        assert not self._open
        self.text = "".join(self.texts)

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))
        if tag not in ("meta", "br", "input"):
            self._open.append(tag)

    def handle_endtag(self, tag):
        assert self._open.pop() == tag

    def handle_data(self, data):
        (self.css if self._open[-1:] == ["style"] else self.texts).append(data)
