//! The measured time of a step, by its number of rows.
//!
//! No formula fits all machines. Rows are nearly free while memory or the disk sets the pace, each
//! costs the same once arithmetic does, and with experts the first few cost the most.

use std::f64::consts::SQRT_2;

/// Point `i` is at the square root of `2^i` rows.
const POINTS: usize = 27;
/// The share of a step's surprise that moves the whole curve, as when the machine slows down.
const DRIFT_RATE: f64 = 0.25;
/// The least share that moves just the nearest points. It is more while they are new.
const SHAPE_RATE: f64 = 0.05;
/// The least and the most that a point is above the one before.
const LEAST_RISE: f64 = 1.005;
const MOST_RISE: f64 = 1.1 * SQRT_2;

#[derive(Clone)]
pub struct StepCurve {
    seconds: [f64; POINTS],
    visits: [f64; POINTS],
}

fn rows_at(point: usize) -> f64 {
    SQRT_2.powi(point as i32)
}

impl StepCurve {
    /// A first estimate, from a step of one row and from what each row of a long step takes.
    pub fn new(one_row: f64, each_row: f64) -> Self {
        let at = |point| one_row.hypot((rows_at(point) - 1.0) * each_row).max(1e-9);
        Self {
            seconds: std::array::from_fn(at),
            visits: [0.0; POINTS],
        }
    }

    pub fn seconds(&self, rows: f64) -> f64 {
        let (point, beyond) = locate(rows);
        self.seconds[point] + beyond * (self.seconds[point + 1] - self.seconds[point])
    }

    pub fn record(&mut self, rows: f64, seconds: f64) {
        // One step that the system interrupted must not move an estimate far.
        let surprise = (seconds / self.seconds(rows)).clamp(0.6, 1.6);
        let (point, beyond) = locate(rows);
        let beyond = beyond.min(1.0);
        let mut powers = [DRIFT_RATE; POINTS];
        for (near, share) in [(point, 1.0 - beyond), (point + 1, beyond)] {
            let rate = SHAPE_RATE.max(1.0 / (3.0 + self.visits[near]));
            powers[near] += share * rate;
            self.visits[near] += share;
        }
        // Beyond what has been measured, the last measured point is the best guide.
        for next in point + 1..POINTS {
            if self.visits[next] == 0.0 {
                powers[next] = powers[next - 1];
            }
        }
        for (seconds, power) in self.seconds.iter_mut().zip(powers) {
            *seconds *= surprise.powf(power);
        }
        self.keep_rising_from(point + usize::from(beyond > 0.5));
    }

    /// Corrects points that have not been measured since the machine or the budget changed.
    fn keep_rising_from(&mut self, fresh: usize) {
        let all = &mut self.seconds;
        for point in fresh + 1..POINTS {
            all[point] = all[point].clamp(all[point - 1] * LEAST_RISE, all[point - 1] * MOST_RISE);
        }
        for point in (0..fresh).rev() {
            all[point] = all[point].clamp(all[point + 1] / MOST_RISE, all[point + 1] / LEAST_RISE);
        }
    }
}

/// The point before so many rows, and how far they are on the way to the next.
fn locate(rows: f64) -> (usize, f64) {
    let rows = rows.max(1.0);
    let point = ((2.0 * rows.log2()) as usize).min(POINTS - 2);
    let start = rows_at(point);
    (point, ((rows - start) / (start * (SQRT_2 - 1.0))).max(0.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_learns_any_machine_from_a_poor_first_estimate() {
        let machines: [fn(f64) -> f64; 3] = [
            |rows| f64::max(0.04, 0.006 * rows),
            |rows| 0.2 + 0.001 * rows,
            |rows| 0.008 * rows.powf(0.6),
        ];
        let sizes = [1.0, 8.0, 2.0, 16.0, 1.0, 4.0, 12.0];
        for machine in machines {
            let mut curve = StepCurve::new(0.02, 0.01);
            for rows in sizes.iter().cycle().take(400) {
                curve.record(*rows, machine(*rows));
            }
            for rows in sizes {
                let ratio = curve.seconds(rows) / machine(rows);
                assert!((0.9..1.1).contains(&ratio), "{ratio} at {rows} rows");
            }
        }
    }
}
