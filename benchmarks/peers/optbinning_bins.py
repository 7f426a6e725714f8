"""optbinning on every column, on all cores: TABLE.parquet TARGET MAX_BINS MIN_SHARE CANDIDATES."""

import json
import sys
import time

import pandas as pd
from optbinning import BinningProcess

x = pd.read_parquet(sys.argv[1])
y = x.pop(sys.argv[2]).to_numpy()
candidates = json.loads(sys.argv[5])
process = BinningProcess(
    list(x),
    max_n_bins=int(sys.argv[3]),
    min_bin_size=float(sys.argv[4]),
    binning_fit_params={
        name: {"monotonic_trend": "auto_asc_desc", "user_splits": candidates.get(name)}
        for name in x
    },
    n_jobs=-1,
)
start = time.perf_counter()
process.fit(x, y)
seconds = time.perf_counter() - start
cuts = {name: process.get_binned_variable(name).splits.tolist() for name in x}
print(json.dumps({"seconds": seconds, "cuts": cuts}))
