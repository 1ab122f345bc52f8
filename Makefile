BUILD_PACKAGES = build-essential cmake python3 pkg-config libclang-dev libnl-3-dev \
	libnl-route-3-dev libibverbs-dev ibverbs-providers
TARGET = $(or $(CARGO_TARGET_DIR),target)
RELEASE = $(TARGET)/release
SEEDS = 1000000
FUZZ_SECONDS = 600
# A test that needs root shows as ignored for any other user. In CI it runs, and fails.
AS_ROOT = $(or $(CI),$(filter 0,$(shell id -u)))
ALL = --workspace --features "osd-net-tests/lab$(if $(AS_ROOT), osd-net-tests/root)"
SLOW_SUITES = ceph disks fairness fuzzed limits memory observation peers placement sessions simulation
QUICK_SUITES = release bench conformance fake_device habits keys layers log pg reports requests resends rules sharing tools

# The latest release, and where it is built from the history.
COMMIT = $(file <tests/saved/release/commit)
RELEASED = $(abspath $(TARGET))/released/$(COMMIT)
ON_RELEASED = RELEASED_PROGRAMS="$(RELEASED)/target/release"

.PHONY: run run-rdma test quick compat record-release lint bench soak fuzz deb installs \
	test-guest test-cluster test-rest benchmark-programs release released packages lab

## Build, benchmark a local daemon, and show its threads.
run: benchmark-programs
	$(RELEASE)/bench-osd --dump-threads

## Do the same over RDMA: on a card, or in the Soft-RoCE guest if there is none.
run-rdma: RUN = $(RELEASE)/bench-osd --ms-type async+rdma --ms-async-rdma-required --dump-threads
run-rdma: benchmark-programs
ifeq ($(wildcard /sys/class/infiniband/*),)
	@tests/lab/install --guest
	@echo "There is no RDMA device, so this runs on Soft-RoCE in an emulated guest." >&2
	tests/lab/rxe-vm $(RUN)
else
	$(RUN)
endif

## Run every test, including those against real Ceph and real verbs.
test: packages lab
	cargo build --locked $(ALL) --bins --examples
	cargo test --locked $(ALL) --no-run
	$(MAKE) --no-print-directory --keep-going --jobs --output-sync test-guest test-cluster test-rest
	cargo test --locked $(ALL) --test replica -- --test-threads 5
	cargo test --locked $(ALL) --test mesh --test pool

# These three mostly wait, or use one core, so they run side by side. A mesh and a search for suspects need the machine to themselves.
test-guest:
	cargo test --locked $(ALL) --test guest
test-cluster:
	cargo test --locked $(ALL) --test cluster -- --test-threads 6
test-rest:
	cargo test --locked $(ALL) --no-fail-fast --lib --bins $(QUICK_SUITES:%=--test %) $(SLOW_SUITES:%=--test %)
	cargo test --locked $(ALL) --doc

## Run the unit tests, the release guard and the fast suites, without the lab. Use it between commits.
quick: packages
	cargo build --locked --workspace --bins --examples
	cargo test --locked --workspace --no-fail-fast --lib $(QUICK_SUITES:%=--test %)

## Run the latest release's programs against the current ones. This needs the git history.
compat: released lab
	cp tests/saved/release/peering_osd.rs "$(RELEASED)/osd-net/examples"
	cd "$(RELEASED)" && cargo check --locked -p osd-net --no-default-features --example peering_osd --target-dir target
	cargo build --locked $(ALL) --bins --examples
	$(ON_RELEASED) cargo test --locked $(ALL) --test compat -- --test-threads 1

## `make record-release COMMIT=HASH` makes that commit the release that `make test` guards.
record-release: released lab
	cargo build --locked $(ALL) --bins
	$(ON_RELEASED) RECORD_RELEASE=$(COMMIT) cargo test --locked $(ALL) --test release -- --test-threads 1
	rm -r tests/saved/release/file_osd
	cp -r "$(RELEASED)/osd-net/examples/file_osd" tests/saved/release
	echo $(COMMIT) >tests/saved/release/commit
	cargo test --locked $(ALL) --test release

## Check formatting, clippy, the docs, and the build without RDMA.
lint: packages tests/fuzz/Cargo.lock
	cargo fmt --all --check
	cargo fmt --manifest-path tests/fuzz/Cargo.toml --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	cargo clippy --locked --workspace --test compat -- -D warnings
	cargo clippy --locked -p osd-net -p osd-net-tools --no-default-features -- -D warnings
	cargo clippy --manifest-path tests/fuzz/Cargo.toml --target-dir $(TARGET) -- -D warnings
	RUSTDOCFLAGS="-D warnings" cargo doc --locked --no-deps --workspace --lib
	cargo check --locked -p osd-net -p osd-net-tools --no-default-features

## Measure osd-net and Ceph in turn, over TCP and in the guest, and every other figure of the manual.
bench: packages
	tests/lab/install --bench
	cargo build --locked --release --workspace --bins --example measure
	$(RELEASE)/examples/measure osd rados pool shallow tcp namespaces depths workloads light overheads tracker watch micro peers model
	LIMIT_S=1800 tests/lab/rxe-vm $(RELEASE)/examples/measure rdma verbs rails heartbeats

## Run many simulator seeds, check that it notices a broken protocol or rule, test heartbeats under load,
## run many meshes and a large one, watch a cluster for an hour, benchmark a pool through faults, and run Ceph's model checker for longer.
soak: lab
	cargo run --locked --release --example simulate -- $(SEEDS)
	RULES_SEEDS=50000 cargo test --locked --workspace --test rules
	CROWD_SEEDS=200 FULL_SIZE=1 cargo test --locked $(ALL) --test fairness
	tests/mutations
	cargo build --locked --workspace
	SOAK_SECONDS=600 cargo test --locked $(ALL) --test peers -- --nocapture saturating
	SOAK_RUNS=10 cargo test --locked $(ALL) --test mesh -- --nocapture --include-ignored healthy two_percent
	SOAK_SECONDS=3600 cargo test --locked $(ALL) --test cluster -- --nocapture raises_no_alert
	SOAK_RUNS=10 cargo test --locked $(ALL) --test pool -- --nocapture
	SOAK_SECONDS=600 SOAK_SEED=random cargo test --locked $(ALL) --test cluster -- --nocapture a_verified_run
	SOAK_OPS=100000 cargo test --locked $(ALL) --test cluster -- --nocapture model_checker
	SOAK_SECONDS=900 SOAK_SEED=random cargo test --locked $(ALL) --test replica -- --nocapture model_checker
	SOAK_REQUESTS=200000 SOAK_SEED=random cargo test --locked $(ALL) --test cluster -- --nocapture random_requests

## Run each fuzz target in turn. This needs cargo-fuzz and a nightly toolchain.
fuzz: packages tests/fuzz/Cargo.lock
	mkdir -p tests/fuzz/corpus
	cp -r tests/fuzz/seeds/. tests/fuzz/corpus
	for target in $$(cargo +nightly fuzz list --fuzz-dir tests/fuzz); do \
		cargo +nightly fuzz run --fuzz-dir tests/fuzz $$target -- \
			-max_total_time=$(FUZZ_SECONDS) -timeout=10 -malloc_limit_mb=32 || exit; \
	done

## Build a Debian package of the three programs.
deb: release
	@tests/packages dpkg-dev
	tools/debian/build $(RELEASE) $(RELEASE)/../debian

## Install from git, from packaged crates and from the Debian package, and run each result.
installs: deb
	tests/installs $$(ls -t $(RELEASE)/../debian/*.deb | head -n 1)

# The fuzz targets are a workspace of their own. This gives them the versions that the product is built with.
tests/fuzz/Cargo.lock: Cargo.lock
	cp $< $@

benchmark-programs: packages
	cargo build --locked --release -p osd-net-tools --bin osd-netd --bin bench-osd

release: packages
	cargo build --locked --release -p osd-net-tools

released: packages
	@git rev-parse --verify --quiet "$(COMMIT)^{commit}" | grep -q "^$(COMMIT)" || { \
		echo "No commit has the hash $(COMMIT). In a shallow clone, run git fetch --unshallow." >&2; exit 1; }
	mkdir -p "$(RELEASED)"
	git archive $(COMMIT) | tar -x -C "$(RELEASED)"
	cd "$(RELEASED)" && cargo build --locked --release -p osd-net-tools --target-dir target

packages:
	@command -v cargo >/dev/null || { echo "Install Rust 1.89 or later first, with rustup." >&2; exit 1; }
	@tests/packages $(BUILD_PACKAGES)

lab: packages
	@tests/lab/install
