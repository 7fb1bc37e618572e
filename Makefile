# Every target installs what it needs; see the README.

PREFIX ?= /usr/local
# Open MPI and UCX pick a real network interface unless they are told not to.
export UCX_NET_DEVICES ?= lo

.PHONY: build demo test lint interop rdma gpu arm soak race install dist

build:
	@scripts/need build-essential
	cargo build --release -p allhands-cli -p allhands-ucc-abi -p allhands-preload

demo:
	@scripts/need build-essential libucx0
	cargo build --release -p allhands-cli -p allhands-demo
	target/release/allhands run -n 4 target/release/train
	target/release/allhands bench allreduce -n 2 --max 1M
	ALLHANDS_NETWORK=tcp target/release/allhands bench allreduce -n 2 --nodes 2 --max 1M
	ALLHANDS_NETWORK=ucx target/release/allhands bench allreduce -n 2 --nodes 2 --max 1M

test:
	scripts/test

lint:
	scripts/lint

# These share the build of the tests, which has debug assertions. QUICK=1 runs fewer of mpi4py's tests.
# rsmpi changes the features of other crates, so its tests need a build of their own, and get a fast one.
interop:
	@scripts/need build-essential pkg-config openmpi-bin libopenmpi-dev libclang-dev iproute2
	CARGO_PROFILE_DEV_OPT_LEVEL=0 cargo test -p allhands-mpi --features rsmpi
	cargo build --workspace --lib --bins --examples
	scripts/interop --built target/debug $(if $(QUICK),--quick) $(FLAGS)
	scripts/interop-preload --built target/debug $(if $(QUICK),--quick)
	scripts/interop-torch
	scripts/interop-dask

rdma:
	scripts/rdma

gpu:
	scripts/gpu

arm:
	scripts/arm

soak:
	scripts/soak

race: build
	for case in $(or $(CASES),shm shm4 shm7 sockets sockets6 tcp tcp6); do benches/yardstick/race $$case --rounds 3 || exit; done

install: build
	scripts/install "$(PREFIX)"

dist: build
	scripts/dist
