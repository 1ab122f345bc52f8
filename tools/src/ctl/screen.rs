//! Draws `top` on the terminal's alternate screen, and watches for the keys that end it.

use std::io::{self, IsTerminal, Read, Write};

use crossterm::style::{Print, Stylize};
use crossterm::terminal::{self, Clear, ClearType, EnterAlternateScreen, LeaveAlternateScreen};
use crossterm::{cursor, execute, queue};
use tokio::sync::oneshot;

/// These are `q` and Ctrl-C, which a terminal in raw mode passes on as a key.
const QUIT_KEYS: [u8; 2] = [b'q', 3];

/// The alternate screen. Dropping it restores the normal screen and the terminal's modes.
pub(super) struct Screen {
    quit: oneshot::Receiver<()>,
}

impl Screen {
    /// Switches to the alternate screen. Returns `None` if standard output is not a terminal.
    pub(super) fn open() -> Option<Self> {
        if !io::stdout().is_terminal() {
            return None;
        }
        let (pressed, quit) = oneshot::channel();
        if io::stdin().is_terminal() && terminal::enable_raw_mode().is_ok() {
            // The thread is never joined, since nothing can interrupt its read.
            std::mem::forget(osd_net::spawn_thread("keys", move || {
                io::stdin()
                    .lock()
                    .bytes()
                    .map_while(Result::ok)
                    .find(|key| QUIT_KEYS.contains(key));
                let _ = pressed.send(());
            }));
        }
        let _ = execute!(io::stdout(), EnterAlternateScreen, cursor::Hide);
        Some(Self { quit })
    }

    /// Completes when one of the keys is pressed, or when the terminal's input ends.
    pub(super) async fn quit(&mut self) {
        if self.quit.is_terminated() || (&mut self.quit).await.is_err() {
            std::future::pending().await
        }
    }

    /// Draws as much of `text` as fits. The first line of each paragraph is a heading.
    pub(super) fn show(&self, text: &str) -> io::Result<()> {
        let (columns, rows) = terminal::size().unwrap_or((80, 24));
        let (mut frame, mut lines, mut is_heading) = (Vec::new(), text.lines(), true);
        for row in 0..rows {
            queue!(frame, cursor::MoveTo(0, row))?;
            let Some(line) = lines.next() else {
                queue!(frame, Clear(ClearType::FromCursorDown))?;
                break;
            };
            let fitted = format!("{line:<0$.0$}", usize::from(columns)).stylize();
            let styled = match line.contains("STUCK") {
                _ if is_heading => fitted.reverse(),
                true => fitted.dark_red().bold(),
                false => fitted,
            };
            queue!(frame, Print(styled))?;
            is_heading = line.is_empty();
        }
        io::stdout().write_all(&frame).and_then(|()| io::stdout().flush())
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        let _ = execute!(io::stdout(), cursor::Show, LeaveAlternateScreen);
        let _ = terminal::disable_raw_mode();
    }
}
