"""What one would write without rolltape: pair by id, check the token ids, and print four metrics.

Each imports only what it uses, since start-up is part of the time.
"""

import json
import sys


def with_duckdb(directory):
    import duckdb

    duckdb.execute("SET enable_progress_bar = false")
    query = """
        SELECT avg(abs(d)), max(abs(d)), avg(exp(d) - d - 1), avg(exp(abs(d)))
        FROM (SELECT unnest(c.logprobs) - unnest(b.logprobs) AS d
              FROM read_parquet(?) b JOIN read_parquet(?) c USING (id) WHERE b.token_ids = c.token_ids)
        WHERE isfinite(d)"""
    return duckdb.execute(query, [f"{directory}/baseline.parquet", f"{directory}/candidate.parquet"]).fetchone()


def with_polars(directory):
    import polars as pl

    baseline, candidate = (pl.scan_parquet(f"{directory}/{name}.parquet") for name in ("baseline", "candidate"))
    paired = baseline.join(candidate, on="id").filter(pl.col("token_ids") == pl.col("token_ids_right"))
    d = pl.col("d")
    deltas = paired.select(d=pl.col("logprobs_right").explode() - pl.col("logprobs").explode()).filter(d.is_finite())
    return (
        deltas.select(a=d.abs().mean(), b=d.abs().max(), c=(d.exp() - d - 1).mean(), e=d.abs().exp().mean())
        .collect()
        .row(0)
    )


if __name__ == "__main__":
    values = map(float, globals()[sys.argv[1]](sys.argv[2]))
    print(
        json.dumps(
            {"metrics": dict(zip(["mean_abs_diff", "max_abs_diff", "k3_kl", "mult_prob_error"], values, strict=True))}
        )
    )
