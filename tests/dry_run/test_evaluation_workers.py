"""A learner on the GPU, evaluated by real worker processes that have none."""

from support import assert_same, assert_same_run, last, run, tiny


def test_workers_score_a_gpu_run_as_it_would_itself(monkeypatch, capsys):
    monkeypatch.setattr("noeira_cli.system.threads.usable_cores", lambda: 2)
    monkeypatch.setattr("noeira_cli.job.workers.WORTHWHILE_STEPS", 0)
    job = tiny("env=half_cheetah", "device=cuda", "total_steps=96", "trainer.eval_every=24", "trainer.threads=2")
    run([*job, "run_dir=beside"])
    assert "evaluation: beside training, on 1 worker" in capsys.readouterr().out
    run([*job, "run_dir=waited", "trainer.eval_workers=0"])
    assert_same_run("waited", "beside")
    assert_same(*(last(folder, "best.pt")["state"] for folder in ("waited", "beside")))
