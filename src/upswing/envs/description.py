"""What upswing has inferred about an env, so that its author can see a wrong guess."""

from collections.abc import Iterator

from upswing.core.spaces import MASK_KEY
from upswing.envs.open import OpenEnv
from upswing.envs.spec import MASK_METHOD, AgentSpec
from upswing.networks.vision import ImageLeaf

_MASK_SOURCES = {"key": f"the observation's '{MASK_KEY}'", "method": f"{MASK_METHOD}()", "info": f"info['{MASK_KEY}']"}


def describe(source: OpenEnv) -> Iterator[str]:
    if source.kind != "agents":
        yield from _mask_and_images(source.layouts)
        return
    for name, group in source.roster.groups.items():
        yield f"The group '{name}' has one policy, for {', '.join(map(str, group.agents))}."
        yield from (f"In '{name}': {sentence}" for sentence in _mask_and_images(group.layouts))


def _mask_and_images(layouts: AgentSpec) -> Iterator[str]:
    if layouts.mask:
        yield f"Actions are masked by {_MASK_SOURCES[layouts.mask]}."
    for picture in filter(None, (ImageLeaf.of(leaf, 1) for leaf in layouts.observation.leaves)):
        name, _, height, width, *_ = picture
        yield f"'{name}' is an image of height {height}, width {width} and depth {picture.channels}."
