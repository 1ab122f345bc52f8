//! Counts a thread's panics. Tokio and an OSD both catch those of the code that they call, so a failed
//! assertion there would not fail its test.

use std::cell::Cell;
use std::sync::Once;

thread_local! {
    static COUNT: Cell<usize> = const { Cell::new(0) };
}

/// Returns how often this thread has panicked since the last call. The first call begins the counting.
pub(super) fn take() -> usize {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let earlier_hook = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            COUNT.set(COUNT.get() + 1);
            earlier_hook(panic);
        }));
    });
    COUNT.take()
}
