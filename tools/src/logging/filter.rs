//! Decides which events are logged: those that `debug_ms` allows, and those inside a chosen span.
//!
//! While neither asks for debug lines, the global maximum level of `tracing` stays below debug. A
//! debug span or event then costs one atomic load, and none of this code runs for it.
//!
//! `EnvFilter` has the same syntax, but it matches a span only when that is created or changed. So
//! it would miss a connection that was open before the filter was set.

use std::fmt;
use std::str::FromStr;

use tracing::subscriber::Interest;
use tracing::{Event, Level, Metadata};
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::layer::Context;
use tracing_subscriber::registry::SpanRef;
use tracing_subscriber::{Layer, Registry};

use super::span_fields::SpanFields;

pub(super) struct Filter {
    default_level: Level,
    pub(super) debug_ms: u8,
    pub(super) span: Option<SpanFilter>,
}

impl Filter {
    pub(super) fn new(default_level: Level, debug_ms: u8) -> Self {
        Self { default_level, debug_ms, span: None }
    }

    /// The most verbose level that is logged in any span or none.
    fn global_level(&self) -> Level {
        match self.debug_ms {
            0 => self.default_level,
            1..5 => Level::INFO,
            5.. => Level::DEBUG,
        }
    }

    /// The most verbose level that can be logged at all.
    fn max_level(&self) -> Level {
        if self.span.is_some() { Level::DEBUG } else { self.global_level() }
    }
}

impl Layer<Registry> for Filter {
    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(self.max_level().into())
    }

    fn register_callsite(&self, metadata: &'static Metadata<'static>) -> Interest {
        if *metadata.level() <= self.max_level() { Interest::always() } else { Interest::never() }
    }

    fn enabled(&self, metadata: &Metadata<'_>, _: Context<'_, Registry>) -> bool {
        *metadata.level() <= self.max_level()
    }

    fn event_enabled(&self, event: &Event<'_>, context: Context<'_, Registry>) -> bool {
        *event.metadata().level() <= self.global_level()
            || self.span.as_ref().is_some_and(|filter| {
                context.event_scope(event).into_iter().flatten().any(|span| filter.matches(&span))
            })
    }
}

/// Chooses spans by name and by the values of their fields, as in `[connection{id=7}]=debug`.
pub(super) struct SpanFilter {
    name: String,
    /// Each field must have exactly this value, as the log prints it.
    fields: Vec<(String, String)>,
}

impl SpanFilter {
    fn matches(&self, span: &SpanRef<'_, Registry>) -> bool {
        span.name() == self.name
            && span.extensions().get::<SpanFields>().is_some_and(|fields| {
                self.fields.iter().all(|(name, value)| fields.get(name) == Some(value))
            })
    }

    fn parse(text: &str) -> Option<Self> {
        let is_name = |name: &str| {
            !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
        };
        let parse_field = |pair: &str| {
            let (name, value) = pair.split_once('=')?;
            let is_valid = is_name(name) && !value.is_empty() && !value.contains(['{', '}']);
            is_valid.then(|| (name.into(), value.into()))
        };
        let span = text.strip_prefix('[')?.strip_suffix("]=debug")?;
        let (name, fields) = match span.split_once('{') {
            Some((name, fields)) => {
                let pairs = fields.strip_suffix('}')?.split(',');
                (name, pairs.map(parse_field).collect::<Option<_>>()?)
            }
            None => (span, Vec::new()),
        };
        is_name(name).then(|| Self { name: name.into(), fields })
    }
}

impl FromStr for SpanFilter {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Self::parse(text).ok_or("expected a filter such as '[connection{id=7}]=debug', or off")
    }
}

impl fmt::Display for SpanFilter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pairs: Vec<_> = self.fields.iter().map(|(name, it)| format!("{name}={it}")).collect();
        match &pairs[..] {
            [] => write!(f, "[{}]=debug", self.name),
            _ => write!(f, "[{}{{{}}}]=debug", self.name, pairs.join(",")),
        }
    }
}
