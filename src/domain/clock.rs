//! The time, which is virtual in tests and benchmarks.

use std::time::{Duration, SystemTime, UNIX_EPOCH};
use tokio::time::Instant;

/// Wall-clock time that advances with tokio's clock, which tests pause.
#[derive(Clone, Copy, Debug)]
pub struct Clock {
    origin: Instant,
    origin_epoch_s: f64,
}

impl Default for Clock {
    fn default() -> Clock {
        let since_epoch = SystemTime::now()
            .duration_since(UNIX_EPOCH)
            .unwrap_or_default();
        Clock::set_to(since_epoch.as_secs_f64())
    }
}

impl Clock {
    /// One that goes by another machine's time.
    pub fn set_to(epoch_s: f64) -> Clock {
        Clock {
            origin: Instant::now(),
            origin_epoch_s: epoch_s,
        }
    }

    /// Seconds since the Unix epoch.
    pub fn now(&self) -> f64 {
        self.origin_epoch_s + self.origin.elapsed().as_secs_f64()
    }

    /// Never returns without a deadline.
    pub async fn reach(&self, deadline: Option<f64>) {
        match deadline
            .and_then(|deadline| Duration::try_from_secs_f64((deadline - self.now()).max(0.0)).ok())
        {
            Some(left) => tokio::time::sleep(left).await,
            None => std::future::pending().await,
        }
    }
}
