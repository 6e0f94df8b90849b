"""The job in upswing."""

import tempfile

import job as work

import upswing

job = work.read_job()
with tempfile.TemporaryDirectory() as folder:
    run = upswing.train(
        job.env,
        job.algo,
        job.steps,
        job.seed,
        folder,
        preset=False,
        num_envs=job.num_envs,
        rollout_steps=job.rollout_steps,
        hidden_sizes=(job.width, job.width),
        gamma=job.gamma,
        learning_rate=job.learning_rate,
        epochs=work.EPOCHS,
        minibatch_size=work.MINIBATCH,
        gae_lambda=work.GAE_LAMBDA,
        clip_range=work.CLIP_RANGE,
        max_grad_norm=work.MAX_GRAD_NORM,
        target_return=job.target,
        eval_every=0 if job.target is None else work.ROLLOUTS_PER_EVALUATION * job.rollout,
        eval_episodes=work.EVALUATED_EPISODES,
        score_episodes=0,
        report=False,
        progress=False,
    )
# From the first row on, so that compiling is left out and all logging is in.
steps, seconds = run.metrics["step"], run.metrics["seconds"]
speed = (steps[-1] - steps[0]) / (seconds[-1] - seconds[0])
work.answer(run.steps, int(run.metrics["gradient_steps"].sum()), speed, run.outcome == "target-reached")
