//! The one reader of vLLM's version.

/// The minor version against which our beliefs about vLLM are checked.
pub const KNOWN_MINOR: u32 = 35;

/// Such as `0.35.1`, `0.36.0rc2.dev4+g1a2b` or `0.35.0+rocm700`.
#[derive(Clone, Copy)]
pub struct Version<'a> {
    pub public: &'a str,
    pub build: &'a str,
}

impl<'a> Version<'a> {
    pub fn of(text: Option<&'a str>) -> Version<'a> {
        let text = text.unwrap_or_default();
        let (public, build) = text.split_once('+').unwrap_or((text, ""));
        Version { public, build }
    }

    /// 35 for 0.35.1. A build from source without its tags calls itself 0.1.dev, which says nothing.
    pub fn minor(self) -> Option<u32> {
        let minor = self.public.strip_prefix("0.")?.split('.').next()?;
        minor.parse().ok().filter(|minor| *minor > 1)
    }

    /// A version that is not known counts as new.
    pub fn is_before(self, minor: u32) -> bool {
        self.minor().is_some_and(|own| own < minor)
    }

    pub fn is_release(self) -> bool {
        self.public.split('.').all(|it| it.parse::<u32>().is_ok())
    }
}
