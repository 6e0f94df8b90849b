"""PPO with one more loss term: the reverse KL from the policy that collected the rollout.

    upswing train Pendulum-v1 --algo examples/extra_loss_term.py:AnchoredPPO --anchor-weight 0.5

The subclass keeps all of PPO's settings, presets and search space.
"""

from dataclasses import dataclass

from jax import Array

from upswing.extend import PPO, Agent, Batch, setting


@dataclass(frozen=True)
class AnchoredPPO(PPO):
    anchor_weight: float = setting(0.1, "The weight of KL(new‖old).", at_least=0)

    def loss(self, agent: Agent, batch: Batch) -> tuple[Array, dict[str, Array]]:
        loss, metrics = super().loss(agent, batch)
        reverse_kl = batch.mean(agent.distribution(batch.inputs).kl(batch.old))
        return loss + self.anchor_weight * reverse_kl, metrics | {"reverse_kl": reverse_kl}
