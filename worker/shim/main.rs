//! Process 1 of every container. It takes orders on standard input, and exits when that closes.
//!
//! It has one thread, so a job that has used up its processes cannot keep it from working.

mod files;
mod frame;
mod ports;
mod steps;
mod sys;

use std::{
    fs::File,
    io::{self, Read, Write},
    os::fd::AsFd,
};

use frame::{Decoder, Frame, Kind, PIECE};
use sys::Interest;

/// The stream to the worker.
struct Worker(File);

impl Worker {
    fn send(&mut self, frame: Frame) -> io::Result<()> {
        let mut bytes = Vec::new();
        frame.encode(&mut bytes);
        self.0.write_all(&bytes)
    }
}

struct Shim {
    worker: Worker,
    files: files::Files,
    steps: steps::Steps,
    ports: ports::Ports,
}

/// The arguments, if any, are the fields of an `Own` order to carry out before exiting.
fn main() -> io::Result<()> {
    if std::process::id() != 1 {
        return Err(io::Error::other("the shim ends every process in sight, so it runs only as process 1"));
    }
    sys::forbid_tracing()?;
    // Most steps start with the shell. On a slow storage driver, reading it now takes milliseconds off the job.
    let _ = File::open("/bin/sh").and_then(|shell| io::copy(&mut shell.take(4 << 20), &mut io::sink()));
    let mut shim = Shim {
        worker: Worker(io::stdout().as_fd().try_clone_to_owned()?.into()),
        files: files::Files::new(),
        steps: steps::Steps::new()?,
        ports: ports::Ports::default(),
    };
    let served = shim.serve(io::stdin().as_fd().try_clone_to_owned()?.into());
    sys::end_all_processes();
    let last_order: Vec<_> = std::env::args().skip(1).collect();
    if !last_order.is_empty() {
        shim.files.own(&Frame::with_fields(Kind::Own, 0, &last_order))?;
    }
    served
}

impl Shim {
    fn serve(&mut self, mut orders: File) -> io::Result<()> {
        let (mut decoder, mut buffer) = (Decoder::default(), vec![0; PIECE]);
        self.worker.send(Frame::bare(Kind::Pong, 0))?;
        loop {
            let mut interests = vec![Interest::read(&orders)];
            self.steps.interests(&mut interests);
            self.ports.interests(&mut interests);
            sys::wait_for(&mut interests)?;
            if interests[0].is_ready() {
                match orders.read(&mut buffer)? {
                    0 => return Ok(()),
                    count => decoder.push(&buffer[..count]),
                }
            }
            while let Some(order) = decoder.pop()? {
                if let Err(error) = self.obey(order) {
                    self.worker.send(Frame::new(Kind::Failed, 0, error.to_string()))?;
                }
            }
            self.ports.advance(&mut buffer, &mut self.worker)?;
            self.steps.advance(&mut buffer, &mut self.worker)?;
        }
    }

    fn obey(&mut self, order: Frame) -> io::Result<()> {
        match order.kind {
            Kind::File | Kind::Content | Kind::Folder | Kind::Link => self.files.put(&order),
            Kind::Get => files::get(&order, &mut self.worker),
            Kind::Own => self.files.own(&order).and_then(|()| self.worker.send(Frame::bare(Kind::Done, 0))),
            Kind::Seal => self.worker.send(Frame::bare(Kind::Done, self.files.seal(&order).into())),
            Kind::Ping => self.worker.send(Frame::bare(Kind::Pong, steps::limits_hit().into())),
            Kind::Run => {
                self.files.close();
                self.steps.start(&order, &mut self.worker)
            }
            Kind::Signal => {
                sys::kill(-1, order.number as i32);
                Ok(())
            }
            Kind::Listen => self.ports.listen(order.number as u16),
            Kind::Data | Kind::Ack | Kind::Close => {
                self.ports.receive(order);
                Ok(())
            }
            _ => Err(frame::malformed()),
        }
    }
}
