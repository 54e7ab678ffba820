//! What `--help` and the man pages say after a command's flags. The manual does not repeat it.

pub const RUN: &str = "\
After a new finding the search stops up to a fifth of --minutes early, to leave
time for minimising a last one. A seed fixes the cases that are drawn, but the
cases that follow up on those depend on what the trials show.";

pub const EXEC: &str = "\
With --force-waits, a wait that was forced counts as a hang, even if it would
have ended. Only rewritten kernels have the fuses that force a wait, and one
that `stressd sites` marks fused* is never forced.

A command that does not end has its control stopped at --control-seconds, and
each run after that is half as long again. Start-up lasts until the command
has last compiled a module or launched a new kernel.

Minimising a failure that only whole runs show takes about 30 of them. A kernel
gets no whole runs under stalls once its replays have given a finding that is
not muted, or once a finding in it has spent its budget of faults or hangs.

Every GPU that the command sees is locked against other stressd processes. The
plugin for pytest is added through PYTEST_PLUGINS and PYTHONPATH.";

pub const CAPTURE: &str = "\
Launches past --max-mib are listed as left out. The exit code is 3 if the
command failed or nothing was captured, and 4 if the disk is full. What was
captured until then stays whole.";

pub const DAEMON: &str = "\
Indexes count among the GPUs that CUDA_VISIBLE_DEVICES leaves. Daemons may share
a corpus, but each needs its own --state and --listen. SIGHUP reads the config
again and starts new rounds.";

pub const REPLAY: &str = "\
The replay of a fault stops at --max-faults hits. A finding in an edited kernel
needs --kernels again. A hang or a fault of a command that takes over a minute
is replayed only in that first minute, and the result says so. The exit code is
3 if no stall fired, or if no run reached the command's own check.";

pub const CHECK: &str = "\
It moves on from a fault, or from a finding of a command, after two hits, since
more would only cost device exceptions or whole runs.";

pub const MERGE: &str = "\
A DIR may also be one finding's folder. The exit code is 2 if something was
skipped and no finding was merged.";

pub const COMPARE: &str = "\
It points to cards if others of the model ran the same driver and libraries
without the bug, and to the software if several cards saw it and do not stand
out from the rest. It names a version if older or newer ones ran without the
bug. If only one card saw it, only that card's trials count for that, and two
parts that changed together are both named. A search repeats a case that fails,
so up to eight hits count as one.";

pub const PRUNE: &str = "\
Compiled kernels go in the order in which they were last used, and those of the
last two minutes stay. If what must stay is over a quota, it says so and still
exits with 0.";

pub const NVCC: &str = "\
The output and the exit code are nvcc's. stressd's own options, such as
--config, go before `nvcc`. It uses the nvcc that the first argument names, or
else that of tools.cuda, the one on PATH, or the one that `stressd doctor` shows.

It adds -lineinfo. NVCC_PREPEND_FLAGS, NVCC_APPEND_FLAGS and -arch=native work
as usual, but keep -arch=native out of options files. ccache is turned off,
since it could give an object that another stressd built. PTX is checked for
this machine's GPU, or for sm_90 if it has none; name another with -arch.";

pub const SITES: &str = "\
A wait that is marked `fused` is timed, and can be forced through. One that is
marked `fused*` is timed and never forced, since its threads meet at a barrier
and cannot be made to leave together. One that is marked `unfused` is tried
once, or with other work between tries. Machine code has no fuses.

A .cu file needs nvcc, and may have 16 MiB. A .ptx file may have 256 MiB, a
cubin 1 GiB, and a file's fat binaries 4 GiB. If ptxas is at hand, sites that
would cost occupancy or serialise wgmma are dropped, and a note says so.";

pub const TRACE: &str = "\
The exit code is 1 if the traced run hung or failed, and 3 if nothing was
recorded. A workload's result is not checked, so the finding of a wrong result
is traced with 0.";

pub const WATCH: &str = "\
CUDA_VISIBLE_DEVICES plays no part. The exit code is 1 after a hang, even one
that ended later. It is 3 if the readings could not tell a hang from work, or
if the watch was shorter than --after. It is 4 if a GPU was lost, gave no reading
for 5 s or needs a reset, or if a record could not be written.

Where NVML's process ids are the host's or are missing, --dump takes only the
one process with a pipe on a machine with one GPU. A stuck line is quoted as its
file is now, if that belongs to the dump's owner or to a library.";

pub const SELFTEST: &str = "\
A specimen is missed if it has not failed within 20 s, and a hang counts only
once it has also stood with no forcing. The seconds and launches are those to
the first hit, from when the kernel is compiled and a worker is ready. The
column `no stalls` has the failed trials of that case without its stalls. The
fixed twin is searched for 0.5 s, or for twice the specimen's time.

Specimens that the GPU is too old for are not run, and nor is the second pass if
the GPU fails the check of patched machine code. The exit code is 4 if a
specimen was missed, or if a twin was flagged or not tested. The findings of the
first pass go to .selftest inside the corpus, where they fail no run.";

pub const BENCH: &str = "\
The exit code is 1 for a finding in a correct workload, 3 if a group could not
run here, and 4 if one failed. These are the groups' methods.

calibration: The median of 15 launches of a null kernel for each of four grids,
the step of %globaltimer, the mean of 32 reads of it, and 63 sleeps for each
length from 100 ns to 100 µs. Reads and sleeps are timed in SM cycles. Power is
NVML's at the end of 1.35 s in which four warps on each SM poll shared memory,
and at the end of as long a rest after that.

specimens: The self-test; the same shapes and conditions with no stalls for 1 s
each; and one launch of each specimen and twin under compute-sanitizer's
racecheck, with a deadlock timeout of 1 s, and synccheck. Kernels keep their
fuses there so that hangs end, and a report that follows a forced wait counts
for the tool. A job is ended after 9 s and tried once more alone. One with no
verdict even then is named, and left out of the count.

false-alarms, shared-gpu: A search of gemm, splitk and tma, in which a launch
counts if its stall fired. The second process multiplies 4096³ matrices.

launch-rate: A gemm that is tuned to 15 µs, in checked bursts of 32 by the
host's clock, against 256 launches of the untouched kernel by the GPU's clock.

replay-rate: That kernel, captured from a process of its own and patched as
machine code, in the search's bursts of 64 against the same loop.

library-rate: 10 s of fp16 calls with fp32 output, with M and N log-uniform to
2,048 and K to 250,000, the first eight heuristics and a search's bursts.

default-run: NVML's mean utilisation over the first five minutes of a default
run, and stressd's resident memory, both read every 50 ms. It uses the corpus.
If it meets new findings, the share without the time on them is given too.

rewriting, patching: The median of seven bursts at 4096³, changed and untouched
in turn.

tma-speed: The fastest of six untouched variants against cuBLASLt's first
heuristic, on the same inputs. Those are sparse, so the card throttles less than
it does on random data.

recovery: The specimen double-arrive with unfused=1, from its launch to the end
of the next worker's first trial.";
