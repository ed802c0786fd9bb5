"""A CUDA graph freezes Python state as compiling does, and a GPU captures every run."""

from support import ROOT, assert_same, custom, last, rows, run, tiny

FILE = ROOT / "tests" / "stateful.py"


def test_a_counter_keeps_its_kernel_out_of_graphs_and_a_callbacks_change_takes_effect():
    def slow_down(agent, row):
        agent.tau = 0.001

    for agent, callbacks in (("Late", []), ("Pull", [slow_down])):
        job = tiny(f"agent._target_={FILE}:{agent}", "device=cuda", "total_steps=60", "trainer.learning_starts=16")
        ended = run([*job, f"run_dir={agent}"], callbacks=callbacks)
        run([*job, f"run_dir=eager{agent}", "trainer.cuda_graph=false"], callbacks=callbacks)
        assert ended["kernels"] == {"update": "eager", "collect": "CUDA graph"}
        assert_same(last(agent)["state"], last(f"eager{agent}")["state"])


def test_a_helpers_counter_keeps_a_step_around_mjx_out_of_graphs():
    job = tiny(f"agent._target_={FILE}:Pull", *custom("SlidingCurriculum", FILE), "env.physics=mjx", "device=cuda")
    ended = run([*job, "trainer.log_every=4", "total_steps=24", "trainer.learning_starts=8", "run_dir=run"])
    assert [row["mean_reward"] for row in rows("run")] == [1, 2, 3, 4, 5, 6]
    assert ended["kernels"] == dict.fromkeys(["update", "act", "store"], "CUDA graph") | {"step": "eager"}
    assert "task.clock.ticks" in ended["fallbacks"][0]["cause"]
