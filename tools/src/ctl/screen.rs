//! Draws `top` on the terminal's alternate screen, and watches for the `q` key.

use std::io::{self, IsTerminal, Read, Write};

use rustix::termios::{self, LocalModes, OptionalActions, Termios};
use tokio::sync::oneshot;

/// The alternate screen. Dropping it restores the normal screen and the terminal's modes.
pub(super) struct Screen {
    /// The modes to restore, or `None` if standard input is not a terminal.
    modes: Option<Termios>,
    quit: oneshot::Receiver<()>,
}

impl Screen {
    /// Switches to the alternate screen. Returns `None` if standard output is not a terminal.
    pub(super) fn open() -> Option<Self> {
        if !io::stdout().is_terminal() {
            return None;
        }
        let (modes, (pressed, quit)) = (termios::tcgetattr(io::stdin()).ok(), oneshot::channel());
        if let Some(mut raw) = modes.clone() {
            raw.local_modes.remove(LocalModes::ICANON | LocalModes::ECHO);
            let _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &raw);
            // The thread is never joined, since nothing can interrupt its read.
            std::mem::forget(osd_net::spawn_thread("keys", move || {
                let _ =
                    io::stdin().lock().bytes().find(|key| !matches!(key, Ok(key) if *key != b'q'));
                let _ = pressed.send(());
            }));
        }
        // Enter the alternate screen, and hide the cursor.
        let _ = write!(io::stdout(), "\x1b[?1049h\x1b[?25l");
        Some(Self { modes, quit })
    }

    /// Completes when `q` is pressed or standard input ends.
    pub(super) async fn quit(&mut self) {
        if self.modes.is_none() || (&mut self.quit).await.is_err() {
            std::future::pending().await
        }
    }

    /// Draws as much of `text` as fits. The first line of each paragraph is a heading.
    pub(super) fn show(&self, text: &str) -> io::Result<()> {
        let size = termios::tcgetwinsize(io::stdout()).ok().filter(|it| it.ws_row > 0);
        let (rows, columns) = size.map_or((24, 80), |it| (it.ws_row.into(), it.ws_col.into()));
        let (mut frame, mut is_heading) = (String::new(), true);
        for (row, line) in text.lines().take(rows).enumerate() {
            // The styles are reverse video, bold red and normal.
            let style = if is_heading {
                "7"
            } else if line.contains("STUCK") {
                "1;31"
            } else {
                "0"
            };
            let line: String = line.chars().take(columns).collect();
            frame += &format!("\x1b[{};1H\x1b[{style}m{line:<columns$}\x1b[0m", row + 1);
            is_heading = line.is_empty();
        }
        let clear_rest = if text.lines().count() < rows { "\r\n\x1b[J" } else { "" };
        write!(io::stdout(), "{frame}{clear_rest}").and_then(|()| io::stdout().flush())
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        let _ = write!(io::stdout(), "\x1b[?25h\x1b[?1049l").and_then(|()| io::stdout().flush());
        self.modes
            .iter()
            .for_each(|it| _ = termios::tcsetattr(io::stdin(), OptionalActions::Flush, it));
    }
}
