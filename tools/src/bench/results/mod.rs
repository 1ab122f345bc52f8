//! The results of runs: how they are shown, saved and compared.
//!
//! | Module | Job |
//! | --- | --- |
//! | `figures` | Is what one host has measured. |
//! | `report`, `details`, `text` | Are the result of one run, as JSON and as text. |
//! | `saved`, `compare` | Store reports, and compare two files of them. |
//! | `run_page`, `sweep_page` | Show one run, or a sweep, as HTML. |
//! | `page`, `plot` | Are the frame and the plots of such a page. |

mod compare;
mod details;
mod figures;
mod page;
mod plot;
mod report;
pub(super) mod run_page;
mod saved;
pub(super) mod sweep_page;
mod text;

pub(super) use self::compare::Compare;
pub(super) use self::details::Details;
pub(super) use self::figures::Figures;
pub(super) use self::page::{escape, page};
pub(super) use self::report::{Report, Setting};
pub(super) use self::saved::{OutputFile, SavedResults};
pub(super) use self::text::sweep_table;
