"""The env that Headrace and the peers share."""

import gymnasium


def env_options(env: str) -> dict[str, int]:
    """As Headrace makes it: ALE would otherwise start a thread for each env."""
    if not env.startswith("ALE/"):
        return {}
    import ale_py

    gymnasium.register_envs(ale_py)
    return {"num_threads": 1}


def vector_env(env: str, num_envs: int) -> gymnasium.vector.VectorEnv:
    """The native vector env. After each episode's end it spends one step, a filler, on the reset."""
    return gymnasium.make_vec(env, num_envs, vectorization_mode="vector_entry_point", **env_options(env))
