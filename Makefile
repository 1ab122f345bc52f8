BUILD_PACKAGES = build-essential cmake python3 pkg-config libclang-dev libnl-3-dev \
	libnl-route-3-dev libibverbs-dev ibverbs-providers
RELEASE = $(or $(CARGO_TARGET_DIR),target)/release
SEEDS = 1000000
FUZZ_SECONDS = 600

.PHONY: run run-rdma test lint bench soak fuzz deb installs measurable release packages lab

## Build, benchmark a local daemon, and show its threads.
run: measurable
	$(RELEASE)/bench-osd --dump-threads

## The same over RDMA: on a card, or in the Soft-RoCE guest if there is none.
run-rdma: RUN = $(RELEASE)/bench-osd --ms-type async+rdma --ms-async-rdma-required --dump-threads
run-rdma: measurable
ifeq ($(wildcard /sys/class/infiniband/*),)
	@tests/lab/install --guest
	@echo "There is no RDMA device, so this runs on Soft-RoCE in an emulated guest." >&2
	tests/lab/rxe-vm $(RUN)
else
	$(RUN)
endif

## Every test, those against real Ceph and real verbs included.
test: packages lab
	cargo build --locked --workspace
	cargo test --locked --workspace --no-fail-fast

lint: packages
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	cargo clippy --locked -p osd-net -p osd-net-tools --no-default-features -- -D warnings
	RUSTDOCFLAGS="-D warnings" cargo doc --locked --no-deps --workspace --lib
	cargo check --locked -p osd-net -p osd-net-tools --no-default-features

## Us and Ceph in turn, over TCP and in the guest, and every other figure of the manual.
bench: packages lab
	cargo build --locked --release --workspace --bins --example measure
	$(RELEASE)/examples/measure tcp workloads overheads micro peers
	LIMIT_S=1200 tests/lab/rxe-vm $(RELEASE)/examples/measure rdma verbs heartbeats

## The simulator at length, proof that it notices a broken engine, and heartbeats under load.
soak: packages
	cargo run --locked --release --example simulate -- $(SEEDS)
	tests/mutations
	cargo build --locked --workspace
	SOAK_SECONDS=600 cargo test --locked --workspace --test peers -- --nocapture saturating

## Each fuzz target in turn. It needs cargo-fuzz and a nightly toolchain.
fuzz: packages
	for target in $$(cargo +nightly fuzz list --fuzz-dir tests/fuzz); do \
		cargo +nightly fuzz run --fuzz-dir tests/fuzz $$target -- \
			-max_total_time=$(FUZZ_SECONDS) -timeout=10 -malloc_limit_mb=32 || exit; \
	done

## A Debian package of the three programs.
deb: release
	@tests/packages dpkg-dev
	tools/debian/build $(RELEASE) $(RELEASE)/../debian

## Installs in each of the three ways, and runs the result.
installs: deb
	tests/installs $$(ls -t $(RELEASE)/../debian/*.deb | head -n 1)

measurable: packages
	cargo build --locked --release -p osd-net-tools --bin osd-netd --bin bench-osd

release: packages
	cargo build --locked --release -p osd-net-tools

packages:
	@command -v cargo >/dev/null || { echo "Install Rust 1.89 or later first, with rustup." >&2; exit 1; }
	@tests/packages $(BUILD_PACKAGES)

lab: packages
	@tests/lab/install
