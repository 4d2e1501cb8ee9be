//! A request to end the run, which every part of it can wait for.

use tokio::sync::watch;

/// The signals received so far. The first stops the run cleanly, and the second hurries that.
#[derive(Clone, Debug, Default)]
pub struct Stop(watch::Sender<Vec<i32>>);

impl Stop {
    pub fn request(&self, signal: i32) {
        self.0.send_modify(|signals| signals.push(signal));
    }

    pub fn signal(&self) -> Option<i32> {
        self.0.borrow().first().copied()
    }

    pub async fn requested(&self) {
        self.after(1).await;
    }

    pub async fn hurried(&self) {
        self.after(2).await;
    }

    async fn after(&self, count: usize) {
        // The channel cannot close while `self` holds its sender.
        let _ = self
            .0
            .subscribe()
            .wait_for(|signals| signals.len() >= count)
            .await;
    }
}
